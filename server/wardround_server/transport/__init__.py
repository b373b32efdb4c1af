"""Calls to sites: the job client, the Flower adapter and the gateway."""
