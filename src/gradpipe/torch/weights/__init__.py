"""What stands for a table among a PyTorch model's weights and gradients."""
