"""What the user's script touches: `parallelize`, and the model and optimizers that it leaves in place."""
