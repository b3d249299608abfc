"""Hosts, devices, and stopping them all at one step."""
