"""What narrowcast computes. Private, and free of any framework: users import `narrowcast`."""
