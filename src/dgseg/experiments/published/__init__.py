"""The tables of the ReVT and SPC-Net papers: the experiment behind every row, and its published values."""
