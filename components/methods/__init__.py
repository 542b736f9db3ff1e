"""One file for each method. A method turns a step's samples into the batch that the engine trains on."""
