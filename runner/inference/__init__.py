"""Using a trained model: predicting, continuing a text, and scoring."""
