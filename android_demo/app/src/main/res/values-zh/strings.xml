<?xml version="1.0" encoding="utf-8"?>
<resources>
    <string name="app_name">TUMamba 舌体分割</string>
    <string name="loading">正在加载…</string>
    <string name="tongue_found">已检测到舌体</string>
    <string name="no_tongue">未检测到舌体</string>
    <string name="no_foreground">只有背景</string>
    <string name="class_score">%1$s：%2$.1f%%</string>
    <string name="latency">%1$.1f 毫秒 · %2$s</string>
    <string name="failed_backends">已跳过 %1$s</string>
    <string name="error">出错了：%1$s</string>
    <string name="no_permission">实时预览需要相机权限。您仍可以选择照片。</string>
    <string name="no_camera">没有可用的相机。您仍可以选择照片。</string>
    <string name="allow_camera">允许使用相机</string>
    <string name="switch_camera">切换镜头</string>
    <string name="live_view">实时预览</string>
    <string name="pick_photo">选择照片</string>
    <string name="save_cut_out">保存抠图</string>
    <string name="saved">已保存</string>
    <string name="not_saved">抠图保存失败，请换一个文件夹再试。</string>
    <string name="unreadable_photo">无法读取这张照片，请另选一张。</string>
    <string name="benchmark">性能测试</string>
    <string name="benchmark_intro">在 GPU 和 CPU 上校验每个模型并计时。离开此页面会中止测试。</string>
    <string name="running">正在测试…</string>
    <string name="run">开始</string>
    <string name="share">分享 JSON</string>
    <string name="benchmark_row">%1$s，%2$s：%3$.2f 毫秒（p90 %4$.2f 毫秒）</string>
</resources>
