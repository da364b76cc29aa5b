"""Support vector machines, solved to a proven duality gap."""
