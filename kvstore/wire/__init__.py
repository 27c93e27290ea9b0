"""What both ends of gRPC and of the session share."""
