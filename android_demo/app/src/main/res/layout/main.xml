<?xml version="1.0" encoding="utf-8"?>
<LinearLayout xmlns:android="http://schemas.android.com/apk/res/android"
    android:layout_width="match_parent" android:layout_height="match_parent"
    android:fitsSystemWindows="true" android:orientation="vertical">

    <FrameLayout android:layout_width="match_parent" android:layout_height="0dp" android:layout_weight="1">

        <androidx.camera.view.PreviewView android:id="@+id/preview"
            android:layout_width="match_parent" android:layout_height="match_parent" />

        <tumamba.demo.OutlineView android:id="@+id/outline"
            android:layout_width="match_parent" android:layout_height="match_parent" />

        <!-- Overlays the preview, since resizing the preview for another line would restart the camera. -->
        <TextView android:id="@+id/status"
            android:layout_width="match_parent" android:layout_height="wrap_content" android:layout_gravity="top"
            android:background="#99000000" android:gravity="center" android:padding="8dp"
            android:text="@string/loading" android:textColor="@android:color/white" />

        <Button android:id="@+id/allow"
            android:layout_width="wrap_content" android:layout_height="wrap_content" android:layout_gravity="center"
            android:text="@string/allow_camera" android:visibility="gone" />
    </FrameLayout>

    <LinearLayout android:layout_width="match_parent" android:layout_height="64dp">
        <Button android:id="@+id/camera" style="@style/BarButton" android:text="@string/switch_camera" />
        <Button android:id="@+id/pick" style="@style/BarButton" android:text="@string/pick_photo" />
        <Button android:id="@+id/save" style="@style/BarButton" android:text="@string/save_cut_out" />
        <Button android:id="@+id/benchmark" style="@style/BarButton" android:text="@string/benchmark" />
    </LinearLayout>
</LinearLayout>
