"""The mesh, the parallel axes and the sharders."""
