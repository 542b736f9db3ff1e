"""Ready-to-run configs and Hydra groups. `--config NAME` finds them."""
