"""What a run stores: its folder and the exported model."""
