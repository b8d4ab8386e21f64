plugins {
    alias(libs.plugins.android.library)
}

android {
    namespace = "tumamba.segmenter"
    compileSdk = libs.versions.sdk.get().toInt()

    defaultConfig {
        minSdk = 24
    }
    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

dependencies {
    api(project(":core"))
}
