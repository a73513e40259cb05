"""What a formula needs: checks of arguments, sharding, segments and tiles."""
