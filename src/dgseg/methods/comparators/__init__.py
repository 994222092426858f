"""The eight baseline methods that the ReVT and SPC-Net papers compare with."""
