"""What a warp, or a warpgroup, does: load fragments and multiply them."""
