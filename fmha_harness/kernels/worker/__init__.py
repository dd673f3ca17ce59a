"""The kernel's side of the process boundary. Only here, and in what it imports, is torch loaded."""
