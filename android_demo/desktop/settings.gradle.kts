// A build that needs neither the Android SDK nor Google's Maven repository. android_demo/check runs it.
pluginManagement {
    repositories {
        mavenCentral()
    }
}

dependencyResolutionManagement {
    repositories {
        mavenCentral()
    }
    versionCatalogs {
        create("libs") { from(files("../gradle/libs.versions.toml")) }
    }
}

rootProject.name = "tumamba-desktop"

include(":core")

project(":core").projectDir = file("../core")
