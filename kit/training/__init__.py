"""What comes before and after fine-tuning. The training itself is transformers' `Trainer`, or a loop."""
