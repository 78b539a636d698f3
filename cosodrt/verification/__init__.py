"""`cosodrt verify`: a bundle on a back end against FP32 PyTorch, stage by stage. Only `recorder` needs PyTorch."""
