"""What stands for a table among a Keras model's weights and gradients."""
