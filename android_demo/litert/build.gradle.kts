plugins {
    alias(libs.plugins.android.library)
}

android {
    namespace = "tumamba.litert"
    compileSdk = libs.versions.sdk.get().toInt()

    defaultConfig {
        minSdk = 24
        buildConfigField("String", "LITERT_VERSION", "\"${libs.versions.litert.get()}\"")
    }
    buildFeatures {
        buildConfig = true
    }
    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

dependencies {
    api(project(":segmenter"))
    implementation(libs.litert)
    implementation(libs.litert.gpu)
}
