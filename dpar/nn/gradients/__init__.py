"""Makes the gradients of wrapped optimizers global."""
