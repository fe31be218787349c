"""What users write: sagas, steps, their options and their values. It compiles to a plan."""
