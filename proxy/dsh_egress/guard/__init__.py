"""What every host shares: the gate, the fail-closed hooks, and the record of each flow."""
