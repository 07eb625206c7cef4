from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "fuzz", deadline=None, database=None, max_examples=20_000, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
