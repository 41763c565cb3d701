"""One solve: its clock, its best plan, its bounds and its verdict. It knows no particular method."""
