"""A trained model as an MLflow model. This runs in a process of its own, which has both torch and MLflow."""
