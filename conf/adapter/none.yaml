# No adapter: the model's own weights are trained.
{}
