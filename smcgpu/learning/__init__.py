"""Methods that learn a model's unknown parameters, each built on filters that have them fixed."""
