"""The runtimes that execute a graph as it is deployed."""
