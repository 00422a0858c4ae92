"""Hands the metadata in settings.ini to setuptools."""

from configparser import ConfigParser

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    version=settings["version"],
    description=settings["description"],
    license_expression=settings["license"],
    python_requires=f">={settings['min_python']}",
    install_requires=settings["requirements"].split(),
    extras_require={
        extra: settings[f"{extra}_requirements"].split()
        for extra in ("notebooks", "formats", "export", "hub", "cluster", "bench", "dev")
    },
    packages=find_packages(include=["bayes_transfer*"]),
    package_data={"bayes_transfer": ["py.typed", "published/*.csv", "static/*"]},
)
