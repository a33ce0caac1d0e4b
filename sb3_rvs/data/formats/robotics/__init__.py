"""Readers for robot demonstration formats."""
