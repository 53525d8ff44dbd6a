"""All that asks the operating system: paths, disks, processes, cores and memory."""
