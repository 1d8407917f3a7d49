"""Internal: sends a run's metrics to TensorBoard, MLflow and Weights & Biases."""
