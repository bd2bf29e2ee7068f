"""A vision-language model as a policy, which reads an episode as one sequence."""
