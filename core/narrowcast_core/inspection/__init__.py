"""What a layer tells of its numerics while it is watched."""
