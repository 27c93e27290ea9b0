"""The topology whose services have disks, and the ways in which those break."""
