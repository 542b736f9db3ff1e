dim: 16
alpha: 32
target_modules: all-linear
