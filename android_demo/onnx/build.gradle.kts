plugins {
    alias(libs.plugins.android.library)
}

android {
    namespace = "tumamba.onnx"
    compileSdk = libs.versions.sdk.get().toInt()

    defaultConfig {
        minSdk = 24
        consumerProguardFiles("consumer-rules.pro")
    }
    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

dependencies {
    api(project(":segmenter"))
    implementation(libs.onnxruntime.android)
}
