"""A local tier: saves commit on the hosts' own disks, and the agents drain them to the directory."""
