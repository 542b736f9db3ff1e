"""A sharded model that scores samples, takes gradients and updates, and the checks that it does so exactly."""
