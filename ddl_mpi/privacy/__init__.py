"""All that a node's contribution passes through before it leaves the node."""
