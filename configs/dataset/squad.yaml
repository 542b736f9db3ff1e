# Questions on Wikipedia passages (Rajpurkar et al., CC BY-SA 4.0), from the hub.
path: rajpurkar/squad
format: squad
