"""What the PyTorch and TensorFlow front ends share."""
