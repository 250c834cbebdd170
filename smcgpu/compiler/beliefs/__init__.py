"""What a particle knows of its marginalised variables while a row runs: one file a family."""
