"""The fault suite: real processes under load, while things break. See README.md."""
