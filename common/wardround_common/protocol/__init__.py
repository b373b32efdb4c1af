"""Wire messages between the coordinator and its sites."""
