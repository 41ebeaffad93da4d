"""Loading, inspecting, running and exporting models."""
