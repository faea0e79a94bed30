"""What a leaf's type is, how two trees differ, and which differences can be repaired."""
