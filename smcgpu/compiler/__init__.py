"""From a model to a step program: trace it into a graph of sites, then evaluate that graph."""
