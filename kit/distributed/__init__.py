"""One model over several processes, on torch.distributed."""
