"""The local tier: frequent saves to the hosts' own memory or disks, each piece on more than one host."""
