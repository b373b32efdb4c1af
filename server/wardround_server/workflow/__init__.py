"""Task sequencing: training, head solving, evaluation and model selection."""
