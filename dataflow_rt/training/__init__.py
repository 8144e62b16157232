"""Fine-tuning. One step is one graph: the forward pass, the loss, the backward pass and the update."""
